package ibcm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/transcript"
	"ipoibd/verbs"
)

// TestTranscripts runs testdata/*.txt on three nodes, a, b and c, that resend twice.
// Indented lines are what the command above them causes. The commands are:
//
//	NODE dial PEER [QP]     Resolve and Connect
//	NODE accept ID [QP]     and likewise establish, reject, notify, disconnect, abandon, release, attrs
//	NODE admit on|off       NODE send fails|works       NODE restart|close|counters|require-grh
//	lose TYPE...            lose the next message of each type
//	replay N [CHANGE]       deliver message N again, or a changed copy
//	wait DURATION           infiniband (the default is RoCE)
func TestTranscripts(t *testing.T) {
	transcript.Run(t, func(t *testing.T, out io.Writer) func([]string) {
		s := &script{t: t, out: out, now: start, nodes: map[string]*node{}, lose: map[string]int{}}
		s.boot(false)
		return func(words []string) {
			s.command(append(words, "", ""))
			s.settle()
		}
	})
}

type sent struct {
	from, to string
	grh      bool // on InfiniBand
	datagram mad.Datagram
}

type script struct {
	t       *testing.T
	out     io.Writer
	now     time.Time
	nodes   map[string]*node
	history []sent
	lose    map[string]int
}

var names = []string{"a", "b", "c"}

func (s *script) boot(infiniBand bool) {
	for i, name := range names {
		s.nodes[name] = newNode(0xa+uint8(i), infiniBand, 0)
	}
	s.settle()
}

func (s *script) printf(format string, args ...any) { fmt.Fprintf(s.out, "    "+format+"\n", args...) }

func (s *script) number(word string) int {
	n, err := strconv.Atoi(word)
	if err != nil {
		s.t.Fatal(err)
	}
	return n
}

func (s *script) command(words []string) {
	switch words[0] {
	case "infiniband":
		s.boot(true)
	case "lose":
		for _, kind := range words[1:] {
			s.lose[kind]++
		}
	case "replay":
		s.replay(s.history[s.number(words[1])-1], words[2])
	case "wait":
		d, err := time.ParseDuration(words[1])
		if err != nil {
			s.t.Fatal(err)
		}
		s.wait(s.now.Add(d))
	default:
		if err := s.call(words[0], words[1], words[2], words[3]); err != nil {
			s.printf("error: %v", err)
		}
	}
}

// wait wakes the nodes only when they ask, so it also tests Deadline.
func (s *script) wait(until time.Time) {
	for {
		next := until
		for _, n := range s.nodes {
			if d := n.Deadline(); !d.IsZero() && d.Before(next) {
				next = d
			}
		}
		if s.now = next; next.Equal(until) {
			return
		}
		s.printf("at %.1fs", s.now.Sub(start).Seconds())
		s.settle()
	}
}

func (s *script) call(name, verb, arg, qp string) error {
	n := s.nodes[name]
	switch verb {
	case "admit":
		n.refuse = arg == "off"
	case "send":
		n.sendErr = map[string]error{"fails": errors.New("send failed")}[arg]
	case "restart":
		s.nodes[name] = newNode(n.digit, n.cfg.Binding.Attr.InfiniBand, 1)
	case "require-grh":
		n.cfg.Binding.Attr.GRHRequired = true
	case "close":
		return n.Close()
	case "counters":
		for _, e := range []stats.Event{stats.EventCMResend, stats.EventRequestDropped, stats.EventMalformedMAD} {
			s.printf("%v %d", e, n.stats.Events[e].Load())
		}
	case "dial":
		target := s.nodes[arg].target()
		if n.cfg.Binding.Attr.GRHRequired { // as package sa gives it
			target.Path.Vector.Global, target.Path.Vector.HopLimit = true, 1
		}
		id, err := n.Resolve(target)
		if err != nil {
			return err
		}
		s.settle()
		return n.Connect(id, s.params(n, id, qp))
	default:
		return s.callWithID(n, verb, signalling.ID(s.number(arg)), qp)
	}
	return nil
}

func (s *script) params(n *node, id signalling.ID, qp string) signalling.Params {
	if qp != "" {
		return n.params(verbs.QPN(s.number(strings.TrimPrefix(qp, "qp="))))
	}
	return n.params(verbs.QPN(id))
}

func (s *script) callWithID(n *node, verb string, id signalling.ID, qp string) error {
	switch verb {
	case "accept":
		return n.Accept(id, s.params(n, id, qp))
	case "establish":
		return n.Establish(id)
	case "reject":
		return n.Reject(id, []byte{0xee})
	case "notify":
		return n.NotifyData(id)
	case "disconnect":
		return n.Disconnect(id)
	case "abandon":
		n.Abandon(id)
	case "release":
		n.Release(id)
	case "attrs":
		init, err1 := n.QPAttr(id, verbs.StateInit)
		s.printf("INIT port %d, P_Key index %d", init.Port, init.PKeyIndex)
		rtr, err2 := n.QPAttr(id, verbs.StateRTR)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		s.printf("RTR  QP %v, receive PSN %x, MTU %d", rtr.DestQPN, rtr.RecvPSN, rtr.PathMTU.Bytes())
		s.printf("     %+v", rtr.Path)
		rts, err := n.QPAttr(id, verbs.StateRTS)
		s.printf("RTS  send PSN %x, ACK timeout %d, retries %d, RNR retries %d", rts.SendPSN, rts.AckTimeout, rts.RetryCount, rts.RNRRetry)
		return err
	default:
		s.t.Fatalf("unknown command %q", verb)
	}
	return nil
}

func (s *script) replay(m sent, change string) {
	tid, msg, _ := decode(&m.datagram)
	r, _ := msg.(*req)
	switch change {
	case "":
	case "from-c":
		m.from = "c"
	case "wrong-qpn":
		d, _ := msg.(*dreq)
		d.recipientQPN++
	case "rfc-service":
		r.service ^= serviceLinux ^ serviceRFC
	case "other-service":
		r.service++
	case "other-partition":
		r.pkey = 0x8001
	case "other-gid":
		r.acceptorGID[14]++
	case "uc":
		r.transport = 1
	case "mtu-4096":
		r.mtu = verbs.MTU4096
	default:
		s.t.Fatalf("unknown change %q", change)
	}
	m.datagram = *encode(tid, msg)
	s.deliver(m)
}

func (s *script) deliver(m sent) {
	s.history = append(s.history, m)
	tid, msg, _ := decode(&m.datagram)
	_, counter := msg.kind()
	kind, fate := strings.ToUpper(counter.String()), ""
	source := s.nodes[m.from].source()
	if m.grh {
		source.Global, source.GID, fate = true, s.nodes[m.from].cfg.Binding.GID.GID, " grh"
	}
	if s.lose[kind] > 0 {
		s.lose[kind]--
		fate += " (lost)"
	} else {
		s.nodes[m.to].in = append(s.nodes[m.to].in, packet{source, m.datagram})
	}
	s.printf("%d. %s -> %s %s tid=%x %s%s", len(s.history), m.from, m.to, kind, tid, describe(msg), fate)
}

// settle polls and delivers until nothing more happens.
func (s *script) settle() {
	for busy := true; busy; {
		busy = false
		for _, name := range names {
			n := s.nodes[name]
			for {
				e, ok, _ := n.Poll(s.now, !n.refuse)
				if !ok {
					break
				}
				s.printf("%s: %s", name, describeEvent(e))
			}
			for _, p := range n.out {
				to := fmt.Sprintf("%x", uint16(p.address.LID)|uint16(p.address.GID[15]))
				grh := p.address.Global && n.cfg.Binding.Attr.InfiniBand
				if grh && p.address.GID != s.nodes[to].cfg.Binding.GID.GID {
					s.t.Errorf("a GRH for %s names %v", to, p.address.GID)
				}
				s.deliver(sent{name, to, grh, p.datagram})
				busy = true
			}
			n.out = nil
		}
	}
}

func describe(msg message) string {
	ids := func(e ends) string { return fmt.Sprintf("ids=%x>%x", e.sender, e.recipient) }
	about := [...]string{"REQ", "REP", "other"}
	switch m := msg.(type) {
	case *req:
		return fmt.Sprintf("id=%x service=%016x qp=%x psn=%x lids=%x>%x", m.sender, m.service, uint32(m.qpn), m.psn, m.diallerLID, m.acceptorLID)
	case *rep:
		return fmt.Sprintf("%s qp=%x psn=%x rnr=%d", ids(m.ends), uint32(m.qpn), m.psn, m.rnrRetry)
	case *mra:
		return fmt.Sprintf("%s about=%s timeout=%d", ids(m.ends), about[m.about], m.timeout)
	case *rej:
		return fmt.Sprintf("%s about=%s reason=%d", ids(m.ends), about[m.about], m.reason)
	case *rtu:
		return fmt.Sprintf("%s private=%x", ids(m.ends), bytes.TrimRight(m.private[:], "\x00"))
	case *dreq:
		return fmt.Sprintf("%s qp=%x", ids(m.ends), uint32(m.recipientQPN))
	case *drep:
		return ids(m.ends)
	default:
		return "?"
	}
}

func describeEvent(e signalling.Event) string {
	types := [...]string{"", "Resolved", "Requested", "Replied", "Established", "Rejected", "Disconnected", "Failed"}
	text := fmt.Sprintf("%s %d", types[e.Type], e.ID)
	if e.From != (verbs.GID{}) {
		text += fmt.Sprintf(" from=%v", e.From)
	}
	if e.SRQ {
		text += " srq"
	}
	if e.Reason != 0 {
		text += fmt.Sprintf(" reason=%d", e.Reason)
	}
	if private := bytes.TrimRight(e.PrivateData, "\x00"); len(private) > 0 {
		text += fmt.Sprintf(" private=%x", private)
	}
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return text
}
