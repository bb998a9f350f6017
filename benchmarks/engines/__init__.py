"""Starts real vLLM servers, and talks to them, for the example, the engine tests and the comparison with NIXL."""
