package daemon

import (
	"net"
	"net/http"
	"strings"
	"testing"
)

func TestMetricsOnTheOverlay(t *testing.T) {
	ip(t, "link set lo up")
	for _, addr := range []string{"198.51.100.1:9755", "[2001:db8::1]:9755"} {
		r := newRig(t, newFabric(t), 1)
		r.file.Addresses, r.file.MetricsListen = prefixes("198.51.100.1/24", "2001:db8::1/64"), addr
		r.start()
		client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
		response, err := client.Get("http://" + addr + "/healthz")
		must(t, err)
		must(t, response.Body.Close())
		if response.StatusCode != http.StatusOK {
			t.Errorf("%s answers %s", addr, response.Status)
		}
		r.stop()
	}
}

func TestTakenMetricsPortSparesAnAdoptedInterface(t *testing.T) {
	ip(t, "tuntap add ipoib0 mode tun multi_queue")
	defer ip(t, "link delete ipoib0")
	taken, err := net.ListenTCP("tcp", &net.TCPAddr{Port: 9756})
	must(t, err)
	defer taken.Close()
	before := interfaceText(t)
	r := newRig(t, newFabric(t), 1)
	r.file.MetricsListen = "198.51.100.1:9756"
	if err := r.tryStart(); err == nil || !strings.Contains(err.Error(), "already in use") {
		t.Errorf("got error %v", err)
	}
	if after := interfaceText(t); after != before {
		t.Errorf("the interface went from\n%s to\n%s", before, after)
	}
}
