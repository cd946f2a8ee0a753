package fake

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// bell is a level that a sleeper can wait for. Its eventfd is made on first request, so
// a simulation that never sleeps makes no system calls.
type bell struct {
	ringing bool
	open    bool
	eventfd int
	word    [8]byte
}

func (b *bell) fd() int {
	if !b.open {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			panic(fmt.Errorf("fake: eventfd: %w", err))
		}
		b.eventfd, b.open = fd, true
		b.sync()
	}
	return b.eventfd
}

func (b *bell) set(ringing bool) {
	if b.ringing != ringing {
		b.ringing = ringing
		b.sync()
	}
}

func (b *bell) sync() {
	switch {
	case !b.open:
	case b.ringing:
		b.word = [8]byte{1}
		_, _ = unix.Write(b.eventfd, b.word[:]) // The count cannot overflow.
	default:
		_, _ = unix.Read(b.eventfd, b.word[:]) // EAGAIN means that it is quiet already.
	}
}

func (b *bell) close() {
	if b.open {
		_ = unix.Close(b.eventfd)
	}
	*b = bell{}
}
