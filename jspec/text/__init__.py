"""Between text and tokens: prompts, detokenizing and grammars."""
