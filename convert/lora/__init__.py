"""Merges a PEFT LoRA adapter into its base model, a few rows at a time."""
