package sim

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

const seedVariable = "IPOIBD_SIM_SEED"

// maxFailures is how many seeds are reported before the rest are given up.
const maxFailures = 40

// each calls run with 0 to n-1, on every core, until too many have failed.
func each(t *testing.T, n int, run func(i int) error) {
	t.Helper()
	var next, failures atomic.Int64
	var running sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		running.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && failures.Load() < maxFailures; i = int(next.Add(1)) - 1 {
				if err := run(i); err != nil {
					failures.Add(1)
					t.Error(err)
				}
			}
		})
	}
	running.Wait()
}

func TestSeeds(t *testing.T) {
	if text := os.Getenv(seedVariable); text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			t.Fatalf("%s must be a number: %v", seedVariable, err)
		}
		if _, err := simulate(seed, os.Stdout, storyOf(seed)); err != nil {
			t.Fatal(err)
		}
		return
	}
	each(t, seeds(), func(i int) error {
		seed := uint64(i + 1)
		if _, err := simulate(seed, nil, storyOf(seed)); err != nil {
			return fmt.Errorf("seed %d failed in %w\nreplay: %s=%d go test -run TestSeeds ./internal/sim", seed, err, seedVariable, seed)
		}
		return nil
	})
}

func TestASeedRepeats(t *testing.T) {
	for seed := uint64(1); seed <= 4; seed++ {
		var traces [2]bytes.Buffer
		var turns [2]int
		for i := range traces {
			w, _ := simulate(seed, &traces[i], storyOf(seed))
			turns[i] = w.turns
		}
		if first := traces[0].String(); first != traces[1].String() || turns[0] != turns[1] || !strings.Contains(first, "connected") {
			t.Errorf("seed %d took %d turns and then %d, or its logs differ", seed, turns[0], turns[1])
		}
	}
}
