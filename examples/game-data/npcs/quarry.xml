<?xml version="1.0" encoding="UTF-8"?>
<npcs zone="Old Quarry">
  <npc id="2101" name="Slate Beetle" level="14" type="monster">
    <stats hp="310" attack="38" defence="52" speed="45"/>
    <drops>
      <drop item="100" min="25" max="60" chance="70"/> <!-- Copper Coin -->
      <drop item="203" min="1" max="3" chance="40"/> <!-- Slate Shell -->
    </drops>
  </npc>
  <npc id="2102" name="Quarry Golem" level="20" type="boss">
    <stats hp="7800" attack="96" defence="88" speed="35"/>
    <skills>
      <skill name="Rockfall" cooldown="20"/>
    </skills>
    <drops>
      <drop item="100" min="900" max="1400" chance="100"/> <!-- Copper Coin -->
      <drop item="302" min="1" max="1" chance="20"/> <!-- Mason's Hammer -->
      <drop item="303" min="1" max="1" chance="9"/> <!-- Moonstone Ring -->
    </drops>
  </npc>
</npcs>
