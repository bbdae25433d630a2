"""The parts that families put together. Each is a frozen spec, whose `build` asks for weights and gives a function."""
