package neighbour

import (
	"container/list"
	"net/netip"
	"time"

	"ipoibd/internal/deadline"
)

// phase is what an entry's timer is waiting for.
type phase uint8

const (
	settled        phase = iota // the next check
	askingDirectly              // the answer to a unicast request
	askingGroup                 // the answer to a broadcast or multicast request
)

type entry struct {
	ip        netip.Addr
	neighbour Neighbour  // zero until resolved
	source    netip.Addr // the hint given to Resolve

	phase  phase
	timer  deadline.Timer[*entry]
	waited time.Duration // in this round of askingGroup, by the time that timer is due

	asked, confirmed, lastUsed time.Time

	list    *list.List
	element *list.Element
}

func (e *entry) known() bool { return e.neighbour != Neighbour{} }

// moveTo makes e the most recent entry of l.
func (e *entry) moveTo(l *list.List) {
	if e.list != nil {
		e.list.Remove(e.element)
	}
	e.list, e.element = l, l.PushBack(e)
}

// oldest returns the least recently used entry of l, or nil.
func oldest(l *list.List) *entry {
	if l.Len() == 0 {
		return nil
	}
	e, _ := l.Front().Value.(*entry)
	return e
}

// add makes an entry, for which there must be room. The caller sets its timer.
func (t *Table) add(now time.Time, ip netip.Addr, l *list.List) *entry {
	e := &entry{ip: ip, lastUsed: now}
	t.entries[ip] = e
	t.schedule(e, now)
	e.moveTo(l)
	return e
}

func (t *Table) remove(e *entry) {
	delete(t.entries, e.ip)
	t.timers.Stop(&e.timer)
	e.list.Remove(e.element)
}

// lose removes an entry and says so. For one that was never resolved, that is always a failure.
func (t *Table) lose(e *entry, failed bool) {
	t.remove(e)
	t.link.Lost(e.ip, failed || !e.known())
}

func (t *Table) markUsed(now time.Time, e *entry) {
	e.lastUsed = now
	e.moveTo(&t.used)
}

func (t *Table) schedule(e *entry, due time.Time) { t.timers.Set(&e.timer, e, due, 0) }

// makeSpareRoom makes room for one entry, if it can do so at no cost to traffic.
// This is all that other nodes' requests can do to the cache.
func (t *Table) makeSpareRoom(now time.Time) bool {
	for len(t.entries) >= t.cfg.Limit {
		e := oldest(&t.spare)
		switch {
		case e == nil:
			return false
		case t.link.InUse(e.ip):
			t.markUsed(now, e)
		default:
			t.lose(e, false)
		}
	}
	return true
}

// makeRoom makes room for one entry. Unfinished resolutions go before entries in use,
// so a scan of dead addresses displaces at most one of those.
func (t *Table) makeRoom(now time.Time) {
	switch {
	case t.makeSpareRoom(now):
	case t.pending.Len() > 0:
		t.lose(oldest(&t.pending), true)
	default:
		t.lose(oldest(&t.used), false)
	}
}
