"""What FlyteAdmin does: the gRPC services that flytekit talks to."""
