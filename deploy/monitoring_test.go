//go:build lab

package deploy_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

func TestAlertRules(t *testing.T) {
	run(t, lab.Tool(t, "promtool", "check", "rules", "--lint-fatal", "monitoring/alerts.yml"))
	run(t, lab.Tool(t, "promtool", "test", "rules", "monitoring/alerts_test.yml"))
}

func TestPrometheusScrapesTheDaemon(t *testing.T) {
	binary := lab.Build(t, "./cmd/ipoibd")
	lab.ToolRoot(t)
	plain := lab.Options{Modules: []string{"rdma_ucm"}}

	// The watched guest gets a second card that leads nowhere but from one port of the host's loopback.
	target, watched := freePort(t), plain
	watched.QEMUArgs = []string{
		"-netdev", "user,id=scrape,restrict=on,ipv6=off,net=203.0.113.0/24,hostfwd=tcp:" + target + "-203.0.113.15:9755",
		"-device", "virtio-net-pci,netdev=scrape,romfile=",
	}
	l := lab.New(t, plain, watched)
	peer, node := l.Guests[0], l.Guests[1]
	node.Run("ip address add 203.0.113.15/24 dev eth1 && ip link set eth1 up")
	peer.Start("%s --address 198.51.100.1/24", peer.Install(binary))
	node.Start("%s --address 198.51.100.2/24 --metrics-listen :9755 --metrics-per-peer", node.Install(binary))
	server := startPrometheus(t, target)
	node.Reach("198.51.100.1", patience)
	node.Transfer(peer, "198.51.100.1", 1_000_000)

	for _, query := range []string{
		`up{job="ipoibd"} == 1`,
		`ipoibd_healthy == 1`,
		`ipoibd_link_info{interface="ipoib0",device="rxe0",cm="rdmacm"}`,
		`ipoibd_bytes_total{direction="tx",transport="rc"} > 1e6`,
		`ipoibd_connections{direction="outbound",state="established"} > 0`,
		`ipoibd_connect_duration_seconds_count > 0`,
		`ipoibd_locked_memory_bytes > 0`,
		`ipoibd_peer_state{state="up"} == 1`,
		`ipoibd_peer_bytes_total{direction="tx"} > 1e6`,
		`absent(ALERTS)`,
	} {
		lab.Eventually(t, patience, func() error { return server.answers(query) })
	}
	for _, query := range dashboardQueries(t) {
		// Panels hide the series that are zero, which here is most of them.
		query = strings.NewReplacer("$instance", ".+", "$__rate_interval", "1m", "> 0", ">= 0").Replace(query)
		lab.Eventually(t, patience, func() error { return server.answers(query) })
	}

	for _, path := range []string{"/healthz", "/readyz"} {
		if _, err := get(target, path); err != nil {
			t.Error(err)
		}
	}
	page, err := get(target, "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	check := lab.Tool(t, "promtool", "check", "metrics")
	check.Stdin = bytes.NewReader(page)
	run(t, check)
}

// prometheus is the address of a running server.
type prometheus string

func startPrometheus(t *testing.T, target string) prometheus {
	t.Helper()
	dir, address := t.TempDir(), freePort(t)
	config := fmt.Sprintf(`
global: {scrape_interval: 2s, evaluation_interval: 2s}
rule_files: [%q]
scrape_configs: [{job_name: ipoibd, static_configs: [{targets: [%q]}]}]
`, filepath.Join(lab.Root(t), "deploy/monitoring/alerts.yml"), target)
	if err := os.WriteFile(dir+"/prometheus.yml", []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := lab.Tool(t, "prometheus", "--config.file="+dir+"/prometheus.yml", "--storage.tsdb.path="+dir+"/data",
		"--web.listen-address="+address, "--log.level=warn")
	cmd.Stderr = t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it may have failed to start up
		_ = cmd.Wait()
	})
	return prometheus(address)
}

// answers returns nil if the query yields a series.
func (p prometheus) answers(query string) error {
	body, err := get(string(p), "/api/v1/query?query="+url.QueryEscape(query))
	if err != nil {
		return err
	}
	var answer struct {
		Data struct{ Result []json.RawMessage }
	}
	if err := json.Unmarshal(body, &answer); err != nil {
		return err
	}
	if len(answer.Data.Result) == 0 {
		return fmt.Errorf("no series for %s", query)
	}
	return nil
}

func dashboardQueries(t *testing.T) []string {
	t.Helper()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(read(t, "monitoring/dashboard.json")), &dashboard); err != nil {
		t.Fatal(err)
	}
	var queries []string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	return queries
}

func get(address, path string) ([]byte, error) {
	response, err := (&http.Client{Timeout: patience}).Get("http://" + address + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", path, response.Status, body)
	}
	return body, err
}

// freePort returns an unused "127.0.0.1:PORT".
func freePort(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}
