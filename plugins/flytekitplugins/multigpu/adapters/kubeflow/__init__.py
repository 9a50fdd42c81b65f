"""PyTorchJobs and MPIJobs of the Kubeflow training operator."""
