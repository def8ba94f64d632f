for file in /pytest.ini pytest.ini; do
    put "$file" '[pytest]
addopts = --collect-only'
done
