from flcs_shared.terminal import interrupt


def main() -> None:
    interrupt.start("flcs_edge.cli")


if __name__ == "__main__":
    main()
