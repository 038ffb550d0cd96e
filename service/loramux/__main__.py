from loramux.cli.main import main

main()
