"""Photos, labels and sample data as a model's inputs."""
