from mec_server.cli import main

main()
