#!/bin/bash
reward=0
if cd /app && [ -f notes.txt ] && [ ! -s notes.txt ]; then reward=1; fi
echo $reward > /logs/verifier/reward.txt
