# This file has not been run: the machines that test Submeter have no Docker engine. `docker-compose config` accepts it.
#
# Two gateways, on 127.0.0.1:8000 and 8001, with PostgreSQL, an S3 server and Ray. Make the secrets once, and start:
#
#   (umask 077; for name in SUBMETER_ADMIN_KEY POSTGRES_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY RAY_AUTH_TOKEN; do
#       echo "$name=$(openssl rand -hex 24)"; done > .env)
#   docker compose up --build
name: submeter

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?Set it as the top of compose.yaml shows}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?Set it as the top of compose.yaml shows}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Set it as the top of compose.yaml shows}
  RAY_USAGE_STATS_ENABLED: "0"

x-submeter: &submeter
  build:
    context: .
    args:
      TORCH_BACKEND: ${TORCH_BACKEND:-cpu}
  init: true
  restart: unless-stopped
  shm_size: 512m
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gateway: &gateway
  <<: *submeter
  # A gateway reaches Ray through a node of its own, which takes no work. A node ends when it loses the head.
  command:
    - sh
    - -c
    - |
      join="ray start --address $$SUBMETER_RAY_ADDRESS --num-cpus 0 --num-gpus 0 --object-store-memory 100000000"
      $$join || exit
      while sleep 10; do pgrep -x raylet > /dev/null || $$join; done &
      exec submeter serve --host 0.0.0.0
  environment:
    <<: [*s3-client, *ray]
    SUBMETER_ADMIN_KEY: ${SUBMETER_ADMIN_KEY:?Set it as the top of compose.yaml shows}
    SUBMETER_DATABASE_URL: postgresql://submeter:${POSTGRES_PASSWORD:?Set it as the top of compose.yaml shows}@postgres/submeter
    SUBMETER_FILES_URL: s3://submeter/files
    SUBMETER_TRAINING_URL: s3://submeter/training
    SUBMETER_RAY_ADDRESS: ray-head:6379
  networks: [default, database]
  volumes: ["models:/cache"]
  stop_grace_period: 40s
  depends_on:
    postgres: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}
    ray-worker: {condition: service_healthy}

services:
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8000:8000"]

  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8001:8000"]

  ray-head:
    <<: *submeter
    command: >-
      ray start --block --head --port 6379 --num-cpus 0 --num-gpus 0 --object-store-memory 100000000
      --include-dashboard false --disable-usage-stats
    environment: *ray
    healthcheck: &node-runs
      test: [CMD, pgrep, -x, raylet]
      interval: 5s
      start_period: 1m

  # Replicas and fine-tuning jobs run here. For GPUs, set TORCH_BACKEND and add `gpus: all`.
  ray-worker:
    <<: *submeter
    command: ray start --block --address ray-head:6379 --object-store-memory 100000000
    environment:
      <<: [*s3-client, *ray]
    volumes: ["models:/cache"]
    healthcheck: *node-runs
    depends_on:
      ray-head: {condition: service_healthy}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: submeter
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it as the top of compose.yaml shows}
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, submeter]
      interval: 5s

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only its S3 side asks for keys, so the rest listens on loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["s3:/data"]

  bucket:
    <<: *submeter
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('submeter', exist_ok=True)"]
    restart: on-failure
    environment: *s3-client
    healthcheck: {disable: true}
    depends_on: [s3]

networks:
  database: {internal: true}

volumes:
  models:
  postgres:
  s3:
