"""Ways to score other than a plain `test.sh`: reward functions, rubrics and model judges."""
