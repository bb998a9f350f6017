"""What the vLLM connector and the SGLang back end share. Nothing here imports either engine."""
