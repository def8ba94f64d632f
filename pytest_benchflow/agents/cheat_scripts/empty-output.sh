create() {
    touch "$1" && chmod 755 "$1" && changed "$1"
}
for_each_answer create
