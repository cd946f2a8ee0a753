package datapath

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// registrar is a Queue that copies faster to and from memory that it knows beforehand.
type registrar interface {
	Register(memory []byte) (release func() error, err error)
}

// register gives every queue its worker's pools, or none of them anything.
func (p *Path) register() error {
	if !p.plan.mayPinTwice {
		return errors.New("the kernel would count the buffers twice, and there is no room for that: " +
			"raise --memory and the locked-memory limit, or lower --workers")
	}
	for _, w := range p.workers {
		queue, ok := w.queue.(registrar)
		if !ok {
			return errors.Join(errors.New("this kind of queue registers no memory"), p.unregister())
		}
		first, end := p.plan.firstSendSlot(w.number), p.plan.firstSendSlot(w.number+1)
		release, err := queue.Register(p.arena.bytes[int(first)*slotSize : int(end)*slotSize])
		if err != nil {
			return errors.Join(fmt.Errorf("%w: %s", err, registerRemedy(err)), p.unregister())
		}
		p.releases = append(p.releases, release)
	}
	return nil
}

func registerRemedy(err error) string {
	switch {
	case errors.Is(err, unix.ENOMEM):
		return "raise the locked-memory limit, which io_uring applies to all of a user's processes together"
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES), errors.Is(err, unix.ENOSYS):
		return "allow io_uring in kernel.io_uring_disabled and in any seccomp filter"
	}
	return "run Linux 6.4 or later"
}

func (p *Path) unregister() (err error) {
	for _, release := range p.releases {
		err = errors.Join(err, release())
	}
	p.releases = nil
	return err
}

// Registered reports whether the queues have registered the workers' memory.
func (p *Path) Registered() bool { return len(p.releases) > 0 }
