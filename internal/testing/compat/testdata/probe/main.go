// Command probe prints one fact a line about the tree that it is built in, on the subject that its argument names.
// It must compile in every release, so it imports few of the tree's packages.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"reflect"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/vishvananda/netlink"

	"ipoibd/internal/cli"
	"ipoibd/internal/config"
	"ipoibd/internal/daemon"
	"ipoibd/metrics"
)

var facts = map[string]bool{}

func note(format string, args ...any) { facts[fmt.Sprintf(format, args...)] = true }

func main() {
	debug.SetTraceback("all")
	time.AfterFunc(time.Minute, func() { panic("the probe is stuck") })
	check(netlink.LinkSetUp(must(netlink.LinkByName("lo"))))
	switch os.Args[1] {
	case "commands":
		noteCommand(cli.Root())
	case "settings":
		for _, file := range os.Args[2:] {
			noteSettings(file)
		}
	case "status":
		noteStatus()
	case "metrics":
		noteMetrics()
	case "routes":
		noteRoutes()
	}
	for _, fact := range slices.Sorted(maps.Keys(facts)) {
		fmt.Println(fact)
	}
}

func noteCommand(cmd *cobra.Command) {
	path := cmd.CommandPath()
	note("%s", path)
	cmd.InitDefaultHelpFlag()
	cmd.InitDefaultVersionFlag()
	for _, word := range cmd.ValidArgs {
		note("%s %s", path, word)
	}
	for _, set := range []*pflag.FlagSet{cmd.Flags(), cmd.InheritedFlags()} {
		set.VisitAll(func(flag *pflag.Flag) {
			note("%s --%s %s", path, flag.Name, flag.Value.Type())
			if flag.Shorthand != "" {
				note("%s -%s is --%s", path, flag.Shorthand, flag.Name)
			}
			if !cmd.HasParent() {
				for _, word := range config.Choices(flag.Name) {
					note("%s --%s=%s", path, flag.Name, word)
				}
			}
		})
	}
	for _, child := range cmd.Commands() {
		noteCommand(child)
	}
}

func ipoibd(stderr io.Writer, args ...string) (stdout []byte, code int) {
	var out bytes.Buffer
	code = cli.Main(context.Background(), args, &out, stderr, daemon.Run)
	return out.Bytes(), code
}

// noteSettings notes what the daemon would make of each key in a file, or of all keys if it is empty.
func noteSettings(file string) {
	out, code := ipoibd(os.Stderr, "check", "--print", "--config", file)
	if code != 0 {
		os.Exit(code)
	}
	var given, settings map[string]any
	check(toml.Unmarshal(must(os.ReadFile(file)), &given))
	check(toml.Unmarshal(out, &settings))
	for key, value := range settings {
		if given[key] != nil || len(given) == 0 {
			note("%s = %s", key, must(json.Marshal(value)))
		}
	}
}

// startDaemon runs a daemon that waits for its device, and returns its status.
func startDaemon(flags ...string) (status []byte) {
	own := fmt.Sprint("--interface=probe", os.Getpid()) // status would otherwise try every daemon on the host
	go func() {
		_, code := ipoibd(os.Stderr, append(flags, own, "--wait-device", "--device", "absent0")...)
		log.Fatal("the daemon ended with status ", code)
	}()
	for ; len(status) == 0; time.Sleep(10 * time.Millisecond) {
		status, _ = ipoibd(io.Discard, "status", "--json", own)
	}
	return status
}

// noteStatus takes the counters' names from a real daemon, and what that has no cause to show from a busy one.
func noteStatus() {
	busy := must(newBusyDaemon(metrics.Source.Stats, metrics.Source.Snapshot).Snapshot(context.Background(), true))
	for _, text := range [][]byte{startDaemon(), must(json.Marshal(busy))} {
		decoder := json.NewDecoder(bytes.NewReader(text))
		var status any
		check(decoder.Decode(&status))
		noteJSON("", status)
	}
	for fact := range facts { // any number may happen to be whole
		if path, ok := strings.CutSuffix(fact, " number"); ok {
			delete(facts, path+" integer")
		}
	}
}

func noteJSON(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			noteJSON(path+"."+key, member)
		}
	case []any:
		for _, element := range value {
			noteJSON(path+"[]", element)
		}
	case float64:
		if value == float64(int64(value)) {
			note("%s integer", path)
		} else {
			note("%s number", path)
		}
	case string, bool:
		note("%s %T", path, value)
	}
}

// busyDaemon is a metrics.Source with something in every field of its status.
// The type parameters stand for internal types, whose import paths differ between releases.
type busyDaemon[Stats, Status any] struct{}

func newBusyDaemon[Stats, Status any](
	func(metrics.Source) *Stats, func(metrics.Source, context.Context, bool) (Status, error),
) busyDaemon[Stats, Status] {
	return busyDaemon[Stats, Status]{}
}

func (busyDaemon[Stats, _]) Stats() *Stats        { return new(Stats) }
func (busyDaemon[_, _]) PerPeer() bool            { return true }
func (busyDaemon[_, _]) Reloads() metrics.Reloads { return metrics.Reloads{} }
func (busyDaemon[_, _]) Alive() error             { return nil }

func (busyDaemon[_, Status]) Snapshot(context.Context, bool) (status Status, _ error) {
	fill(reflect.ValueOf(&status).Elem())
	return status, nil
}

const filler = "1"

func fill(v reflect.Value) {
	switch {
	case !v.CanSet():
	case v.Type() == reflect.TypeFor[netip.Prefix]():
		v.Set(reflect.ValueOf(netip.MustParsePrefix("198.51.100.1/24")))
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			fill(v.Field(i))
		}
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	case v.Kind() == reflect.String:
		v.SetString(filler)
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.CanInt():
		v.SetInt(1)
	case v.CanUint():
		v.SetUint(1)
	case v.CanFloat():
		v.SetFloat(0.5)
	}
}

func noteMetrics() {
	server := must(metrics.Listen("127.0.0.1:0", newBusyDaemon(metrics.Source.Stats, metrics.Source.Snapshot)))
	page := must(io.ReadAll(must(http.Get("http://" + server.Addr().String() + "/metrics")).Body))
	for _, family := range regexp.MustCompile(`(?m)^# TYPE (ipoibd_.*)`).FindAllSubmatch(page, -1) {
		note("%s", family[1])
	}
	label := regexp.MustCompile(`(\w+)="([^"]*)"`)
	for _, series := range regexp.MustCompile(`(?m)^(ipoibd_\w+)(\S*) `).FindAllStringSubmatch(string(page), -1) {
		var names []string
		for _, pair := range label.FindAllStringSubmatch(series[2], -1) {
			names = append(names, pair[1])
			if pair[2] != filler && pair[1] != "le" && series[1] != "ipoibd_build_info" {
				note("%s has %s", series[1], pair[0])
			}
		}
		note("%s{%s}", series[1], strings.Join(names, ","))
	}
}

// noteRoutes asks for each route that any release has had, since a server cannot list its own.
func noteRoutes() {
	const metricsAddress = "127.0.0.1:9755"
	startDaemon("--metrics-listen", metricsAddress)
	socket := regexp.MustCompile(`@ipoibd/\d+/\w+/\w+`).Find(must(os.ReadFile("/proc/thread-self/net/unix")))
	for _, server := range []struct {
		name, network, address string
		routes                 []string
	}{
		{"metrics", "tcp", metricsAddress, []string{"GET /metrics", "GET /healthz", "GET /readyz"}},
		{"control", "unix", string(socket), []string{
			"GET /status", "POST /ping", "POST /reload", "GET /profile/cpu?duration=1ms", "GET /profile/heap", "GET /profile/goroutine",
		}},
	} {
		client := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial(server.network, server.address)
		}}}
		for _, route := range server.routes {
			method, path, _ := strings.Cut(route, " ")
			response := must(client.Do(must(http.NewRequest(method, "http://ipoibd"+path, nil))))
			must(io.Copy(io.Discard, response.Body))
			note("%s: %s answers %d", server.name, route, response.StatusCode)
		}
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
