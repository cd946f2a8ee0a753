//go:build lab

package sim

import "os"

func soak() bool { return os.Getenv("IPOIBD_SOAK") == "1" }

const settings = 5

func seeds() int {
	if soak() {
		return 4000
	}
	return 1000
}

// failuresPerCall is how many occurrences of each call are made to fail.
func failuresPerCall() int {
	if soak() {
		return 60
	}
	return 12
}
