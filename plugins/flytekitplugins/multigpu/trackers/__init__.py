"""One run of Weights & Biases or MLflow for one job, through restarts and retries."""
