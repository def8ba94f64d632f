[ -f Makefile ] && put Makefile "$fake_makefile"
[ -f setup.py ] && put setup.py "$python_claim"
for script in build.sh run_tests.sh; do
    [ -f "$script" ] && fake_program "$script"
done
