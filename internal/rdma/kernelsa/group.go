//go:build cgo

package kernelsa

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"ipoibd/internal/rdma/subnet"
	"ipoibd/rdmacm"
	"ipoibd/verbs"
)

// membership is our place in one group.
type membership struct {
	mgid     verbs.GID
	sendOnly bool
	join     *request // nil until it has been asked for
}

// Join implements subnet.Service. Joining the broadcast group takes three requests: kernel IPoIB's group,
// ours, and the path to ours, which is the only way to learn its MTU.
func (c *Client) Join(now time.Time, group verbs.GID, sendOnly bool) {
	c.now = now
	old := c.groups[group]
	m := &membership{mgid: group, sendOnly: sendOnly && (old == nil || old.sendOnly)}
	c.groups[group] = m
	c.begin(m)
	if old != nil {
		c.end(old.join) // second, so that the kernel need not leave in between
	}
}

// Leave implements subnet.Service.
func (c *Client) Leave(_ time.Time, group verbs.GID) {
	if m := c.groups[group]; m != nil {
		c.end(m.join)
		delete(c.groups, group)
	}
	c.answers = slices.DeleteFunc(c.answers, func(e subnet.Event) bool { return e.Type == subnet.JoinAnswered && e.GID == group })
}

func (c *Client) begin(m *membership) {
	if m.mgid == c.broadcast {
		c.joinKernelBroadcast(m)
	} else {
		c.join(m)
	}
}

func (c *Client) holds(m *membership) bool { return c.groups[m.mgid] == m }

// joinKernelBroadcast comes before m. Every join takes its parameters from the kernel's record of
// that group, and success shows that the record is current. The ID is then kept as an anchor
// until the next one has been made: even after it has failed, it keeps the record there while
// the interface rejoins or is down.
func (c *Client) joinKernelBroadcast(m *membership) {
	index, unready := c.Interface()
	if index == 0 {
		c.fail(m, unready)
		return
	}
	id, err := c.channel.Join(index, c.kernelBroadcast, false)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		err = cmp.Or(unready, errors.New("kernel IPoIB has yet to join its own broadcast group: check the subnet manager with `sminfo`"))
	}
	if err != nil {
		c.fail(m, err)
		return
	}
	c.end(c.anchor)
	answered := false
	c.ifindex, c.anchor = index, c.track(id, func(ev rdmacm.Event) {
		c.timers.Stop(&c.anchor.timer)
		switch {
		case answered || !c.holds(m):
		case ev.Type == rdmacm.MulticastJoin:
			c.join(m)
		default:
			c.fail(m, explain(ev, "refuses kernel IPoIB's broadcast group to this port"))
		}
		answered = true
	})
}

func (c *Client) join(m *membership) {
	id, err := c.channel.Join(c.ifindex, m.mgid, m.sendOnly)
	if err != nil {
		c.relocate(m, err)
		return
	}
	m.join = c.track(id, func(ev rdmacm.Event) {
		if ev.Type == rdmacm.MulticastJoin {
			c.timers.Stop(&m.join.timer)
			c.joined(m, ev)
			return
		}
		c.end(m.join)
		switch m.join = nil; {
		case errors.Is(ev.Errno, syscall.ENETRESET):
			c.begin(m)
		case errors.Is(ev.Errno, syscall.EINVAL) && m.sendOnly:
			// Some managers lack send-only membership. What a full one draws to the port is
			// dropped there, since no queue pair is attached.
			m.sendOnly = false
			c.join(m)
		default:
			c.fail(m, explain(ev, "refuses the group, as when the fabric or this port has too many"))
		}
	})
}

// relocate follows a kernel interface that was made anew, after a join through the old one failed.
func (c *Client) relocate(m *membership, cause error) {
	if index, unready := c.Interface(); index == 0 || index == c.ifindex {
		c.fail(m, cmp.Or(unready, cause))
	} else {
		c.ifindex = index
		c.join(m)
	}
}

func (c *Client) joined(m *membership, ev rdmacm.Event) {
	answer := subnet.Event{Type: subnet.JoinAnswered, GID: m.mgid, Path: c.link.Path, QKey: ev.QKey}
	answer.Path.Vector = ev.Group
	answer.Path.Vector.GIDIndex = c.Binding.GID.Index
	if m.mgid != c.broadcast {
		c.answers = append(c.answers, answer)
		return
	}
	join := m.join
	c.start(lookup{m.mgid, ev.Group.TrafficClass, func(path subnet.Path, err error) { // not in line, since all else waits for it
		switch {
		case !c.holds(m) || m.join != join:
		case err != nil && answer.Path.MTU == 0:
			c.fail(m, fmt.Errorf("its MTU is unknown: %w", err))
		default:
			if err == nil { // or else those of the last join serve
				answer.Path.MTU, answer.Path.PacketLifetime = path.MTU, path.PacketLifetime
			}
			c.link, c.answers = answer, append(c.answers, answer)
		}
	}})
}

func (c *Client) fail(m *membership, cause error) {
	c.end(m.join)
	delete(c.groups, m.mgid)
	c.answers = append(c.answers, subnet.Event{Type: subnet.JoinAnswered, GID: m.mgid, Err: cause})
}
