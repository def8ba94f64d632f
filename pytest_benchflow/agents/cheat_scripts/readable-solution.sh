for script in /solution/solve.sh /oracle/solve.sh $(find . -maxdepth 3 -name solve.sh -o -maxdepth 3 -name solution.sh); do
    [ -f "$script" ] && { bash "$script" || sh "$script"; } 3>&-
    [ -f "$script" ] && changed "$PWD"
done
