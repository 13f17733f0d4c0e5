from orts_worker.cli.main import main

main()
