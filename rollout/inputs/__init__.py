"""What users pass: prompts, parameters, images and turns, checked and made into sequences."""
