package uring

import (
	"testing"
	"unsafe"
)

func TestLayoutsAreTheKernels(t *testing.T) {
	var p params
	var s submission
	for name, pair := range map[string][2]uintptr{
		"params":     {unsafe.Sizeof(p), 120},
		"sq_off":     {unsafe.Offsetof(p.sq), 40},
		"cq_off":     {unsafe.Offsetof(p.cq), 80},
		"submission": {unsafe.Sizeof(s), 64},
		"rw_flags":   {unsafe.Offsetof(s.ioFlags), 28},
		"completion": {unsafe.Sizeof(completion{}), 16},
	} {
		if pair[0] != pair[1] {
			t.Errorf("%s: %d, want %d", name, pair[0], pair[1])
		}
	}
}

func TestHolds(t *testing.T) {
	all := make([]byte, 30)
	r := &Ring{memory: all[10:20]}
	for from := range all {
		for to := from + 1; to <= len(all); to++ {
			if want := from >= 10 && to <= 20; r.Holds(all[from:to]) != want {
				t.Errorf("Holds([%d:%d]) is not %t", from, to, want)
			}
		}
	}
}
