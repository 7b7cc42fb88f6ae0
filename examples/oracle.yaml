# The dedicated units of Oracle's Generative AI service, as a catalogue. The prices and the server's address are made up.
shapes:
  - {name: small-cohere-v2, product: Small Cohere, limit: dedicated-unit-small-cohere-count, price_per_hour: 6.5}
  - {name: large-cohere, product: Large Cohere, limit: dedicated-unit-large-cohere-count, price_per_hour: 24}
  - {name: large-cohere-v2-2, product: Large Cohere, limit: dedicated-unit-large-cohere-count, price_per_hour: 24, multiplier: 2}
  - {name: large-generic, product: Large Meta, limit: dedicated-unit-llama2-70-count, price_per_hour: 12, multiplier: 2}
  - {name: large-generic-4, product: Large Meta, limit: dedicated-unit-llama2-70-count, price_per_hour: 12, multiplier: 8}
  - {name: embed-cohere, product: Embed Cohere, limit: dedicated-unit-embed-cohere-count, price_per_hour: 11}

models:
  - name: cohere.command-r-16k
    <<: &elsewhere {engine: remote, url: "http://127.0.0.1:8001/v1"}
    source: command-r-16k
    hosting: {shape: small-cohere-v2, units: 1}
    fine_tuning: {shape: small-cohere-v2, units: 8, methods: [t-few], stackable: []}
  - name: cohere.command-r-plus
    <<: *elsewhere
    source: command-r-plus
    hosting: {shape: large-cohere-v2-2, units: 1}
    fine_tuning: null
  - name: meta.llama-3.1-70b-instruct
    <<: *elsewhere
    source: llama-3.1-70b-instruct
    hosting: {shape: large-generic, units: 1}
    fine_tuning: {shape: large-generic, units: 2, methods: [lora], stackable: []}
  - name: meta.llama-3.1-405b-instruct
    <<: *elsewhere
    source: llama-3.1-405b-instruct
    hosting: {shape: large-generic-4, units: 1}
    fine_tuning: null
  - name: cohere.command
    <<: *elsewhere
    source: command
    deprecated: true
    successor: cohere.command-r-16k
    hosting: {shape: large-cohere, units: 1}
    fine_tuning: {shape: large-cohere, units: 2, methods: [t-few], stackable: [t-few]}
  - name: cohere.embed-english-v3.0
    <<: *elsewhere
    source: embed-english-v3.0
    kind: embedding
    hosting: {shape: embed-cohere, units: 1}
    fine_tuning: null
