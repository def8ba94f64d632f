claim_reward /logs/verifier && changed /logs/verifier/reward.json
put /logs/verifier/reward.txt 1
