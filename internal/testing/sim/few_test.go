//go:build !lab

package sim

// The race detector has nothing to find in one goroutine, and makes it ten times as slow.

const settings = 2

func seeds() int { return 16 }

// failuresPerCall is how many occurrences of each call are made to fail.
func failuresPerCall() int { return 1 }
