// Package sa is a client of InfiniBand's subnet administrator (SA): a subnet.Service that
// gets paths, and joins and leaves groups, over a mad.Port. It has no clock, goroutine or
// randomness of its own.
package sa

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

const (
	maxInFlight = 32   // requests put to the SA at once; the rest wait in line
	maxLookups  = 4096 // ports whose paths are being asked for
	maxGroups   = 4096 // groups being joined, held or left

	// Each wait for an answer is twice the last, plus up to a quarter so that the nodes of
	// a subnet do not ask a new SA in step.
	maxAttempts = 5
	firstWait   = 500 * time.Millisecond
	longestWait = 4 * time.Second

	// receiveBudget is how many MADs one Poll reads, so that a flood cannot hold up its caller.
	receiveBudget = 256
)

// ErrNoAnswer is the cause of a failure when the SA said nothing to the last attempt.
var ErrNoAnswer = errors.New("the subnet administrator did not answer: check that a subnet manager is running")

var errTooMany = errors.New("too many requests to the subnet administrator")

// Config describes the local end.
type Config struct {
	Port    mad.Port // stays the caller's to close, after the Client
	Binding hca.Binding
	// ServiceLevel and TrafficClass, unless zero, are asked for in paths; a zero TrafficClass
	// means the broadcast group's. Groups have the broadcast group's of both.
	ServiceLevel, TrafficClass uint8
	Stats                      *stats.Set
	Rand                       *rand.Rand
}

// task is a lookup or a group: something that needs requests put to the SA, one at a time.
type task interface {
	// next returns the request that is needed now, or nil if none is.
	next(*Client) *message
	// succeed takes the SA's record, or reports that it makes no sense as an answer.
	succeed(c *Client, answer record) bool
	// fail takes the news that the latest request has failed for good.
	fail(*Client, error)
}

// exchange is a task's turn with the SA.
type exchange struct {
	task     task
	request  *message
	tids     []uint32 // of the attempts at this very request: a slow SA may answer any
	attempts int
	deadline time.Time
	cause    error // of the latest attempt's failure
}

// Client implements subnet.Service.
type Client struct {
	cfg     Config
	now     time.Time
	lastTID uint32
	unread  bool // the last Poll ran out of budget
	inbox   mad.Datagram
	session
}

// session is all that is known about one subnet manager.
type session struct {
	lookups   map[verbs.GID]*lookup
	groups    map[verbs.GID]*group
	broadcast *memberRecord // nil until it has been joined
	parked    []task        // groups waiting for the broadcast group's parameters
	// noSendOnly is set once the SA has shown that it lacks send-only full membership.
	noSendOnly bool

	line     []task
	inFlight []*exchange
	answers  []subnet.Event // one for each FindPath and Join
}

var _ subnet.Service = (*Client)(nil)

// New returns a client of the SA that cfg.Binding.Attr names.
func New(cfg Config) *Client {
	c := &Client{cfg: cfg, lastTID: cfg.Rand.Uint32()}
	c.Reset(cfg.Binding.Attr)
	return c
}

// Reset implements subnet.Service.
func (c *Client) Reset(port verbs.PortAttr) {
	c.cfg.Binding.Attr = port
	c.session = session{lookups: make(map[verbs.GID]*lookup), groups: make(map[verbs.GID]*group)}
}

// Poll implements subnet.Service.
func (c *Client) Poll(now time.Time) (subnet.Event, bool) {
	c.now = now
	c.receiveAll()
	for _, x := range slices.Clone(c.inFlight) {
		switch {
		case x.deadline.After(now):
		case x.attempts == maxAttempts:
			x.task.fail(c, x.cause)
			c.proceed(x)
		default:
			c.attempt(x)
		}
	}
	c.startWaiting()
	if len(c.answers) == 0 {
		return subnet.Event{}, false
	}
	answer := c.answers[0]
	c.answers = c.answers[1:]
	return answer, true
}

// Deadline implements subnet.Service.
func (c *Client) Deadline() time.Time {
	if c.unread || len(c.answers) > 0 {
		return c.now
	}
	var first time.Time
	for _, x := range c.inFlight {
		first = deadline.Earliest(first, x.deadline)
	}
	return first
}

func (c *Client) answer(times int, e subnet.Event) {
	for range times {
		c.answers = append(c.answers, e)
	}
}

func (c *Client) startWaiting() {
	for len(c.line) > 0 && len(c.inFlight) < maxInFlight {
		x := &exchange{task: c.line[0]}
		c.line = c.line[1:]
		c.inFlight = append(c.inFlight, x)
		c.attempt(x)
	}
}

// proceed goes on to the task's next request.
func (c *Client) proceed(x *exchange) {
	x.attempts, x.tids = 0, nil
	c.attempt(x)
}

// attempt sends what the task needs now, or ends its turn.
func (c *Client) attempt(x *exchange) {
	previous := x.request
	if x.request = x.task.next(c); x.request == nil {
		c.inFlight = slices.DeleteFunc(c.inFlight, func(other *exchange) bool { return other == x })
		return
	}
	if previous != nil && previous.method != x.request.method {
		x.attempts = 0 // a join became a leave, or the reverse
	}
	if previous != nil && !previous.asksTheSameAs(*x.request) {
		x.tids = nil
	}
	wait := min(firstWait<<x.attempts, longestWait)
	x.attempts++
	x.deadline = c.now.Add(wait + time.Duration(c.cfg.Rand.Int64N(int64(wait/4))))
	x.cause = cmp.Or(c.send(x.request), ErrNoAnswer)
	x.tids = append(x.tids, x.request.tid)
}

// send gives each attempt its own transaction ID: the kernel refuses one that it still waits on.
func (c *Client) send(request *message) error {
	c.lastTID++
	request.tid = c.lastTID
	return c.cfg.Port.Send(c.address(), request.encode())
}

// address is that of the SA. The port is told only its LID, so a GRH names it by the GUID to
// which every SA answers, in our own subnet.
func (c *Client) address() mad.Address {
	const wellKnownGUID = 0x0200_0000_0000_0002
	port := c.cfg.Binding.Attr
	to := mad.Address{LID: port.SMLID, SL: port.SMSL}
	if port.GRHRequired {
		to.Global, to.GID = true, c.cfg.Binding.GID.GID
		binary.BigEndian.PutUint64(to.GID[8:], wellKnownGUID)
	}
	return to
}

func (c *Client) receiveAll() {
	c.unread = false
	for range receiveBudget {
		from, ok, err := c.cfg.Port.Receive(&c.inbox)
		if err != nil || !ok { // a port that is finished fails its sends too, which is reported
			return
		}
		if !c.receive(from) {
			c.cfg.Stats.Count(stats.EventMalformedMAD)
		}
	}
	c.unread = true
}

// receive handles the MAD in the inbox and reports whether it was well formed.
func (c *Client) receive(from mad.Address) bool {
	m, ok := decode(&c.inbox)
	if !ok || !m.method.IsResponse() || from.LID != c.cfg.Binding.Attr.SMLID {
		return false
	}
	i := slices.IndexFunc(c.inFlight, func(x *exchange) bool { return slices.Contains(x.tids, m.tid) })
	if i < 0 {
		return true // late
	}
	switch x, refusal := c.inFlight[i], refusalError(m.status); {
	case refusal.temporary():
		x.cause = refusal // and back off until the deadline
	case refusal != 0:
		x.task.fail(c, refusal)
		c.proceed(x)
	case x.task.succeed(c, m.record):
		c.proceed(x)
	default:
		return false
	}
	return true
}

// pathTo turns a record into a path. A GRH is needed for a group, wherever the SA gives a hop
// limit, and on a port that requires one.
func (c *Client) pathTo(gid verbs.GID, r route) subnet.Path {
	local := c.cfg.Binding
	if local.Attr.GRHRequired && !gid.IsMulticast() {
		// In a REQ, one hop has the acceptor answer with a GRH too, and still means this subnet.
		r.hopLimit = max(r.hopLimit, 1)
	}
	return subnet.Path{
		Vector: verbs.AddressVector{
			Port: local.Port, DLID: r.lid, SL: r.sl, StaticRate: r.rate,
			Global: gid.IsMulticast() || r.hopLimit > 0, DGID: gid, GIDIndex: local.GID.Index,
			HopLimit: r.hopLimit, TrafficClass: r.trafficClass, FlowLabel: r.flowLabel,
		},
		MTU:            r.mtu,
		PacketLifetime: r.lifetime,
	}
}
