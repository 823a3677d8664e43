from flcs_server.cli import main

main()
