//go:build cgo

// Package kernelsa is the subnet.Service of --cm rdmacm on InfiniBand: the kernel's own client of
// the subnet administrator (SA), through librdmacm. Unlike package sa it needs no privilege, and
// is safe beside kernel IPoIB: the SA lists a port once in each group, and only the kernel knows
// when the last user has left. The kernel also leaves for us if we are killed.
package kernelsa

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/wire"
	"ipoibd/rdmacm"
	"ipoibd/verbs"
)

// answerTimeout ends a request for which the kernel, or ibacm before it, gave no event.
const answerTimeout = 3 * time.Second

// Options describe the local end.
type Options struct {
	Binding hca.Binding
	// Interface returns the index of the partition's kernel interface, or zero if there is none,
	// and what is wrong with it, if anything.
	Interface func() (index int, err error)
	// ServiceLevel, unless zero, replaces that of each path to a port. TrafficClass is asked for
	// in paths; zero means the broadcast group's.
	ServiceLevel, TrafficClass uint8
	// Wake is called from another goroutine when Poll has work that FD does not show.
	Wake func()
}

// Client implements subnet.Service.
type Client struct {
	Options
	channel *rdmacm.Channel
	now     time.Time

	requests map[*rdmacm.ID]*request
	timers   deadline.Heap[*request]
	answers  []subnet.Event

	line     []lookup
	inFlight int // lookups

	// broadcast is our link's group, and kernelBroadcast that of kernel IPoIB in the partition.
	broadcast, kernelBroadcast verbs.GID

	groups  map[verbs.GID]*membership
	anchor  *request     // see joinKernelBroadcast
	ifindex int          // of the kernel interface, as of the anchor
	link    subnet.Event // the answer to joining broadcast
}

// request is an ID, and what to do with its events.
type request struct {
	id     *rdmacm.ID
	handle func(rdmacm.Event)
	timer  deadline.Timer[*request]
}

var _ subnet.Service = (*Client)(nil)

// Open returns a client, which the caller closes.
func Open(o Options) (*Client, error) {
	channel, err := rdmacm.NewChannel()
	if err != nil {
		return nil, fmt.Errorf("cannot ask the kernel for paths and groups: %w", err)
	}
	return &Client{
		Options: o, channel: channel, requests: map[*rdmacm.ID]*request{}, groups: map[verbs.GID]*membership{},
		broadcast:       wire.Groups{PKey: o.Binding.PKey, Apart: true}.Broadcast(),
		kernelBroadcast: wire.Groups{PKey: o.Binding.PKey}.Broadcast(),
	}, nil
}

// FD is to be waited on, edge-triggered.
func (c *Client) FD() int { return c.channel.FD() }

// Close implements subnet.Service.
func (c *Client) Close() error { return c.channel.Close() }

// track has handle called for each event of id, and with ETIMEDOUT unless the timer is stopped.
func (c *Client) track(id *rdmacm.ID, handle func(rdmacm.Event)) *request {
	r := &request{id: id, handle: handle}
	c.requests[id] = r
	c.timers.Set(&r.timer, r, c.now.Add(answerTimeout), 0)
	return r
}

// end cancels a request, or leaves its group. r may be nil.
func (c *Client) end(r *request) {
	if r != nil {
		c.timers.Stop(&r.timer)
		delete(c.requests, r.id)
		_ = r.id.Close() // whatever the kernel keeps goes with the channel
	}
}

// Reset implements subnet.Service.
func (c *Client) Reset(port verbs.PortAttr) {
	for _, r := range c.requests {
		if r != c.anchor {
			c.end(r)
		}
	}
	clear(c.groups)
	c.Binding.Attr, c.answers, c.line, c.inFlight = port, nil, nil, 0
}

// Poll implements subnet.Service.
func (c *Client) Poll(now time.Time) (subnet.Event, bool) {
	c.now = now
	for {
		ev, ok, _ := c.channel.Next() // a device that has gone is the node's to notice
		if !ok {
			break
		}
		if r := c.requests[ev.ID]; r != nil {
			r.handle(ev)
		}
	}
	for r := range c.timers.Due(now) {
		c.timers.Stop(&r.timer)
		r.handle(rdmacm.Event{Type: rdmacm.Unreachable, Errno: syscall.ETIMEDOUT})
	}
	c.startLookups()
	if len(c.answers) == 0 {
		return subnet.Event{}, false
	}
	answer := c.answers[0]
	c.answers = c.answers[1:]
	return answer, true
}

// Deadline implements subnet.Service.
func (c *Client) Deadline() time.Time {
	if len(c.answers) > 0 {
		return c.now
	}
	return c.timers.Next()
}

// explain words the event that failed a request. The kernel reports every refusal as EINVAL,
// and a host whose manager has died refuses too.
func explain(ev rdmacm.Event, refusal string) error {
	switch {
	case errors.Is(ev.Errno, syscall.ETIMEDOUT):
		return errors.New("the subnet manager did not answer: check it with `sminfo`, and restart ibacm if that runs here")
	case errors.Is(ev.Errno, syscall.EINVAL):
		return fmt.Errorf("no subnet manager is running, or it %s: check with `sminfo`", refusal)
	}
	return fmt.Errorf("asking the subnet manager ended in %v (%w)", ev.Type, ev.Errno)
}
