"""`vllm perturb export`: perturbed weights as a Hugging Face checkpoint."""
