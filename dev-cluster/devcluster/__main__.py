from devcluster.cli import main

main(prog_name="dev-cluster")
