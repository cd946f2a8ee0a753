package datapath

import (
	"errors"
	"fmt"
)

// registrar is a Queue that copies faster to and from memory that it knows beforehand.
type registrar interface {
	Register(memory []byte) (release func() error, err error)
}

// register gives every queue its worker's pools, or none of them anything.
func (p *Path) register() error {
	if !p.plan.mayPinTwice {
		return fmt.Errorf("the kernel would count %d bytes as locked: raise --memory and the locked-memory limit above that",
			p.plan.sizePinnedTwice())
	}
	for _, w := range p.workers {
		queue, ok := w.queue.(registrar)
		if !ok {
			return errors.Join(errors.New("this kind of queue registers no memory"), p.unregister())
		}
		first, end := p.plan.firstSendSlot(w.number), p.plan.firstSendSlot(w.number+1)
		release, err := queue.Register(p.arena.bytes[int(first)*slotSize : int(end)*slotSize])
		if err != nil {
			return errors.Join(fmt.Errorf("%w: run Linux 6.4 or later, with kernel.io_uring_disabled=0", err), p.unregister())
		}
		p.releases = append(p.releases, release)
	}
	return nil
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
