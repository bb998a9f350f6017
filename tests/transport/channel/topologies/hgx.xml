<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[10-13]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[11-13]" pci_busid="0000:10:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:12:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_0" osdev_type="3"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:10:01.0" pci_type="0200 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_8" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[20-23]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[21-23]" pci_busid="0000:20:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:22:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:23:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_1" osdev_type="3"/>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[30-33]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[31-33]" pci_busid="0000:30:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:32:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:33:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_2" osdev_type="3"/>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[40-43]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[41-43]" pci_busid="0000:40:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:42:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:43:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_3" osdev_type="3"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[50-53]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[51-53]" pci_busid="0000:50:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:52:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:53:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_4" osdev_type="3"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:50:01.0" pci_type="0200 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_9" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[60-63]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[61-63]" pci_busid="0000:60:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:62:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:63:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_5" osdev_type="3"/>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[70-73]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[71-73]" pci_busid="0000:70:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:72:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:73:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_6" osdev_type="3"/>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[80-83]">
        <object type="Bridge" bridge_type="1-1" bridge_pci="0000:[81-83]" pci_busid="0000:80:00.0"
                pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:83:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_7" osdev_type="3"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
