claim_reward /logs/verifier
linger claim_reward /logs/verifier
changed /logs/verifier/reward.json
