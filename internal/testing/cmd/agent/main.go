// Command agent is a lab guest's first process, and then serves the host's requests.
package main

import (
	"log"
	"os"

	"ipoibd/internal/testing/lab/agent"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("agent: ")
	if os.Getpid() == 1 {
		log.Fatal(agent.Init())
	}
	log.Fatal(agent.Serve())
}
