package deadline

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// TestHeapAgreesWithASortedList sets, moves and stops timers at random, with many due together.
func TestHeapAgreesWithASortedList(t *testing.T) {
	var (
		h      Heap[int]
		timers [32]Timer[int]
		due    = map[int]time.Time{}
		now    = time.Unix(1, 0)
		random = rand.New(rand.NewPCG(1, 2))
	)
	for step := range 2000 {
		switch item := random.IntN(len(timers)); random.IntN(8) {
		case 0:
			h.Stop(&timers[item])
			delete(due, item)
		case 1:
			now = now.Add(time.Second)
		default:
			due[item] = now.Add(time.Duration(random.IntN(6)) * time.Second)
			h.Set(&timers[item], item, due[item], uint64(item))
		}
		order := slices.SortedFunc(maps.Keys(due), func(a, b int) int { return cmp.Or(due[a].Compare(due[b]), a-b) })
		var next time.Time
		if len(order) > 0 {
			next = due[order[0]]
		}
		if h.Len() != len(due) || !h.Next().Equal(next) || !slices.Equal(slices.Sorted(h.All()), slices.Sorted(maps.Keys(due))) {
			t.Fatalf("step %d: %d timers from %v, want %v", step, h.Len(), h.Next(), due)
		}

		want := slices.DeleteFunc(order, func(item int) bool { return due[item].After(now) })
		var got []int
		for item := range h.Due(now) {
			got = append(got, item)
			h.Stop(&timers[item])
			delete(due, item)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("step %d: %v were due, want %v", step, got, want)
		}
	}
}
