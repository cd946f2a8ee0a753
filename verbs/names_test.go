package verbs_test

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"ipoibd/verbs"
)

func TestErrorKeepsErrno(t *testing.T) {
	err := fmt.Errorf("dial: %w", &verbs.Error{Op: "ibv_create_qp", Errno: syscall.ENOMEM})
	if !errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EINVAL) {
		t.Errorf("%v matches the wrong errno", err)
	}
	if got, want := err.Error(), "dial: ibv_create_qp: cannot allocate memory"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEveryValueHasItsOwnName(t *testing.T) {
	seen := map[string]bool{"": true}
	for i := range 256 {
		for _, name := range []string{verbs.Status(i).String(), verbs.EventType(i).String()} {
			if seen[name] {
				t.Errorf("value %d is named %q", i, name)
			}
			seen[name] = true
		}
	}
}
