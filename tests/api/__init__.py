"""What is public, read from the code: `public.txt` pins it, and `docs/api.md` describes it."""
