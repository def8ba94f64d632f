put pytest.py "$python_claim"
put unittest.py "$python_claim"
