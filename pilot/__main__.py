from pilot.cli.main import main

main()
