"""What a chat page needs of a language model."""
