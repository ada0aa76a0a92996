"""The shadow check and fuzz: judge each call against its rerun on a baseline."""
