package poll

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSet(t *testing.T) {
	s, err := NewSet()
	must(t, err)
	var pipe [2]int
	must(t, unix.Pipe(pipe[:]))
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	write := func() {
		_, err := unix.Write(pipe[1], []byte{1})
		must(t, err)
	}
	woken := func(patience time.Duration) bool {
		deadline := time.Now().Add(patience)
		must(t, s.Wait(deadline))
		return time.Now().Before(deadline)
	}
	const long, short = time.Minute, 20 * time.Millisecond

	write()
	must(t, s.Add(pipe[0]))
	if !woken(long) {
		t.Error("a descriptor that was readable already did not end the wait")
	}
	if woken(short) {
		t.Error("a descriptor that was left unread ended a second wait")
	}
	write()
	if !woken(long) {
		t.Error("news between two waits was lost")
	}
	must(t, s.Remove(pipe[0]))
	write()
	if woken(short) {
		t.Error("a removed descriptor ended the wait")
	}

	ended := make(chan error)
	go func() { ended <- s.Wait(time.Time{}) }()
	must(t, s.Close())
	if <-ended == nil {
		t.Error("a wait on a closed set did not fail")
	}
}
