// Command holder opens many real connections to one ipoibd through librdmacm, each in the name of
// a node of its own, and keeps them idle until it is ended. Its flags can make it a faulty peer.
//
//	holder [flags] ADDR[:PORT]
package main

import (
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/config"
	"ipoibd/internal/wire"
	"ipoibd/rdmacm"
	"ipoibd/verbs"
)

const (
	dialsAtOnce     = 16 // well below any sensible backlog
	resolveTimeout  = 5 * time.Second
	answerTimeout   = time.Minute
	probesPerSecond = 20 // an ipoibd node's most
	receiveMTU      = 65524
	sendDepth       = 4

	// The made-up nodes' numbers start here, clear of those of real ones.
	firstQPN  = 0x800000
	firstPort = 20000
)

type holder struct {
	to    netip.AddrPort
	from  netip.Addr
	first int
	probe bool

	privateData []byte   // in place of a true hello
	frames      [][]byte // to send on the first connection

	channel     *rdmacm.Channel
	device      *verbs.Device // opened once the first address has resolved
	cq          *verbs.CQ
	conns       map[*rdmacm.ID]*conn
	established []*conn
}

type conn struct {
	node   int
	qp     *verbs.QP
	closed bool
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("holder: ")
	h := &holder{conns: map[*rdmacm.ID]*conn{}}
	count := flag.Int("count", 1000, "number of connections")
	flag.IntVar(&h.first, "first", 0, "number of the first node, to keep two holders apart")
	flag.BoolVar(&h.probe, "probe", false, "pose as ipoibd nodes and send their liveness probes, not as plain RFC 4755 ones")
	flag.TextVar(&h.from, "from", netip.Addr{}, "source `address`")
	flag.Func("private", "private data to dial with, in `HEX`", func(text string) (err error) {
		h.privateData, err = hex.DecodeString(text)
		return err
	})
	flag.Func("send", "a frame to send, as `HEX[:SIZE]` with zeros up to SIZE; repeatable", h.addFrame)
	flag.Parse()

	var err error
	if addr, addrErr := netip.ParseAddr(flag.Arg(0)); addrErr == nil {
		h.to = netip.AddrPortFrom(addr, config.DefaultPort)
	} else if h.to, err = netip.ParseAddrPort(flag.Arg(0)); err != nil {
		log.Fatal("give the daemon's underlay ADDR[:PORT]")
	}
	if err := h.connect(*count); err != nil {
		log.Fatalf("after %d connections: %v", len(h.established), err)
	}
	if err := h.sendFrames(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("holding %d connections\n", *count)
	log.Fatal(h.hold())
}

func (h *holder) connect(count int) (err error) {
	if h.channel, err = rdmacm.NewChannel(); err != nil {
		return err
	}
	for progress := time.Now(); len(h.established) < count; {
		for len(h.conns) < min(count, len(h.established)+dialsAtOnce) {
			id, err := h.channel.NewID()
			if err != nil {
				return err
			}
			h.conns[id] = &conn{node: h.first + len(h.conns)}
			if err := id.ResolveAddr(h.from, h.to, resolveTimeout); err != nil {
				return err
			}
			progress = time.Now()
		}
		if err := h.serve(time.Second); err != nil {
			return err
		}
		if time.Since(progress) > answerTimeout {
			return errors.New("the daemon does not answer")
		}
	}
	return nil
}

func (h *holder) hold() error {
	frame := make([]byte, wire.HeaderLen)
	wire.PutExtensionHeader(frame, wire.KindProbe)
	completions := make([]verbs.Completion, 16)
	// As a daemon does, it probes in one burst each second.
	burst := min(max(len(h.established)/int(config.Default().Keepalive.Seconds()), 1), probesPerSecond)
	for turn := 0; ; turn++ {
		if !h.probe {
			if err := h.serve(time.Hour); err != nil {
				return err
			}
			continue
		}
		if turn%burst == 0 {
			if err := h.serve(time.Second); err != nil {
				return err
			}
		}
		if _, err := h.cq.Poll(completions); err != nil {
			return err
		}
		if c := h.established[turn%len(h.established)]; !c.closed {
			// A full queue means that the daemon is paused, which is its test's business.
			_, _ = c.qp.PostSend([]verbs.Send{{Buf: frame, Inline: true, Signaled: true}})
		}
	}
}

// serve waits for events, and handles all that are pending.
func (h *holder) serve(timeout time.Duration) error {
	_, err := unix.Poll([]unix.PollFd{{Fd: int32(h.channel.FD()), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
	if err != nil && !errors.Is(err, unix.EINTR) {
		return err
	}
	for {
		event, ok, err := h.channel.Next()
		if !ok || err != nil {
			return err
		}
		if err := h.handle(event); err != nil {
			return err
		}
	}
}

func (h *holder) handle(event rdmacm.Event) error {
	id, c := event.ID, h.conns[event.ID]
	switch event.Type {
	case rdmacm.AddrResolved:
		return id.ResolveRoute(resolveTimeout)
	case rdmacm.RouteResolved:
		if err := h.createQP(id, c); err != nil {
			return err
		}
		privateData := h.privateData
		if privateData == nil {
			privateData = h.hello(c).Bytes()
		}
		return id.Connect(rdmacm.Params{QPN: c.qp.QPN(), RetryCount: 7, RNRRetry: 7, PrivateData: privateData})
	case rdmacm.ConnectResponse:
		if err := advance(id, c.qp, verbs.StateInit, verbs.StateRTR, verbs.StateRTS); err != nil {
			return err
		}
		h.established = append(h.established, c)
		return id.Establish()
	case rdmacm.Disconnected:
		c.closed = true
		fmt.Printf("node %d was disconnected\n", c.node)
		return errors.Join(id.Close(), c.qp.Close())
	default:
		return fmt.Errorf("%v (reason %d, errno %d)", event.Type, event.Reason, int(event.Errno))
	}
}

func (h *holder) hello(c *conn) wire.Hello {
	hello := wire.Hello{QPN: verbs.QPN(firstQPN + c.node), ReceiveMTU: receiveMTU}
	if h.probe {
		defaults := config.Default()
		hello.Extended, hello.Features = true, wire.FeatureProbe
		hello.PKey, hello.QKey = defaults.PKey, defaults.QKey
		hello.Port, hello.Lane, hello.Incarnation = uint16(firstPort+c.node), uint32(c.node), 1
	}
	return hello
}

func (h *holder) createQP(id *rdmacm.ID, c *conn) (err error) {
	if h.device == nil {
		name, _ := id.Device()
		if h.device, err = verbs.Open(name); err != nil {
			return err
		}
		if h.cq, err = h.device.CreateCQ(min(h.device.Attr().MaxCQE, 1<<14), nil); err != nil {
			return err
		}
	}
	c.qp, err = h.device.CreateQP(verbs.QPConfig{
		Type: verbs.RC, SendCQ: h.cq, RecvCQ: h.cq,
		Capacity: verbs.QPCapacity{SendDepth: sendDepth + len(h.frames), RecvDepth: 1, InlineBytes: wire.HeaderLen},
	})
	return err
}

func advance(id *rdmacm.ID, qp *verbs.QP, states ...verbs.QPState) error {
	for _, state := range states {
		attr, err := id.QPAttr(state)
		if err != nil {
			return err
		}
		if err := qp.Modify(attr); err != nil {
			return err
		}
	}
	return nil
}
