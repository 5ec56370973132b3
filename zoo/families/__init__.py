"""One file for each family: how its config reads, what its tensors are called and where its pictures go."""
