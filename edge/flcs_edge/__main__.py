from flcs_edge.cli import main

main()
