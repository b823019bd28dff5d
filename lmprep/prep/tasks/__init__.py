"""Task files: questions with known answers, in our layout or a published one."""
