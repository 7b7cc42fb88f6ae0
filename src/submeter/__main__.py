from submeter.cli import main

main()
